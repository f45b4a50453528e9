# The two gauges must reach the custom metrics API, as through Prometheus and prometheus-adapter.
# Until they do, the Deployment stays at minReplicas.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: gannet
  labels:
    app.kubernetes.io/name: gannet
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: gannet
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric:
          name: vllm:num_requests_waiting
        target:
          type: AverageValue
          averageValue: "8"
    # The queue is empty whenever there are enough pods, so alone it would remove busy ones.
    # This is three quarters of --max-batch; lower it if the KV cache fills before the batch does.
    - type: Pods
      pods:
        metric:
          name: vllm:num_requests_running
        target:
          type: AverageValue
          averageValue: "192"
  behavior:
    # A new pod takes minutes to help, and the queue that called for it stays that long.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies:
        - type: Pods
          value: 2
          periodSeconds: 120
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - type: Pods
          value: 1
          periodSeconds: 180
