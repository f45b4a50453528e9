apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: gannet
  labels:
    app.kubernetes.io/name: gannet
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gannet
  maxUnavailable: 1
  # A pod that cannot load its model does not hold up the draining of its node.
  unhealthyPodEvictionPolicy: AlwaysAllow
