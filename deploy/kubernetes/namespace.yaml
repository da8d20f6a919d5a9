apiVersion: v1
kind: Namespace
metadata:
  name: tallygate
  labels: {pod-security.kubernetes.io/enforce: restricted, pod-security.kubernetes.io/warn: restricted}
---
# A headless service that gives every pod a DNS record, for the StatefulSet and for Prometheus.
apiVersion: v1
kind: Service
metadata: {name: pods}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: tallygate}
  ports: [{name: http, port: 8080}]
