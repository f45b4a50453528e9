apiVersion: v1
kind: Service
metadata:
  name: gannet
  labels:
    app.kubernetes.io/name: gannet
spec:
  selector:
    app.kubernetes.io/name: gannet
  ports:
    - name: http
      port: 80
      targetPort: http
