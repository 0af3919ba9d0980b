"""What offers a node's GPUs to Kubernetes: the device plugin and the DRA driver."""
