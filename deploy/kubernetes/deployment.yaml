# Needs the Secret that docs/operations.md creates. The autoscaler sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gannet
  labels:
    app.kubernetes.io/name: gannet
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gannet
  strategy:
    rollingUpdate:
      maxSurge: 1
      # With 0, an update would wait for ever in a cluster that has no spare GPU.
      maxUnavailable: 1
  # Longer than the start-up probe allows.
  progressDeadlineSeconds: 4200
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gannet
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      # Covers --drain-delay-seconds and --drain-seconds.
      terminationGracePeriodSeconds: 150
      # Keeps GANNET_PORT=tcp://... and the like, made from Services' names, out of the options.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: gannet
      containers:
        - name: gannet
          # Built from docker/Dockerfile. Put the name that you pushed it under here.
          image: gannet
          imagePullPolicy: IfNotPresent
          args:
            - --model=HuggingFaceTB/SmolLM2-135M-Instruct
            # A pod whose GPU cannot be used fails, and does not serve slowly from the CPU.
            - --device=cuda
            - --host=0.0.0.0
            - --port=8080
            - --api-key-file=/etc/gannet/api-key
            - --log-format=json
            - --max-batch=256
            # Nodes go on sending requests for a moment after a pod is told to stop.
            - --drain-delay-seconds=10
            - --drain-seconds=120
          env:
            - name: HF_HOME
              value: /data
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: gannet
                  key: hf-token
                  optional: true
          ports:
            - name: http
              containerPort: 8080
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            # No limit on the CPU: while the engine's thread is throttled, the GPU idles.
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
          # An hour to download and load. The other two probes begin when this one has passed.
          startupProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 720
          livenessProbe:
            httpGet:
              path: /health
              port: http
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: models
              mountPath: /data
            - name: key
              mountPath: /etc/gannet
              readOnly: true
      volumes:
        # Outlives a restart of the container. With a ReadWriteMany claim, pods share one download.
        - name: models
          emptyDir:
            sizeLimit: 100Gi
        - name: key
          secret:
            secretName: gannet
            defaultMode: 0440
            items:
              - key: api-key
                path: api-key
