"""What the operator and a source pod exchange, and the pins that record which bytes a URI gave."""
