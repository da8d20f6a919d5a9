apiVersion: apps/v1
kind: Deployment
metadata: {name: ingest}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/component: ingest}}
  template:
    metadata: {labels: {app.kubernetes.io/component: ingest}}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/component: ingest}}
      containers:
        - name: tallygate
          args: [run, ingest, --data=/var/lib/tallygate]
          envFrom: [{secretRef: {name: kafka}}, {secretRef: {name: databases}}]
          resources: {requests: {cpu: 250m, memory: 256Mi}}
      volumes: [{name: state, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ingest}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: ingest}}
