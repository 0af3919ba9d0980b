# OpenShift with NVIDIA's GPU Operator. See docs/install.md.
# restricted-v2 refuses a pod that names a user outside its namespace's range.
assignedUserIds: true
agent:
  securityContextConstraints: privileged
  cache:
    # With no categories, so that a container of any namespace can read the part that it mounts.
    selinuxContext: system_u:object_r:container_file_t:s0
# Any user may create a project named `monitoring`, but none whose name starts with `openshift-`.
monitoring:
  from:
    - namespaceSelector:
        matchExpressions:
          - key: kubernetes.io/metadata.name
            operator: In
            values: [openshift-monitoring, openshift-user-workload-monitoring]
