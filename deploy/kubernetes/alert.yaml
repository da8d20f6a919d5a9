apiVersion: apps/v1
kind: Deployment
metadata: {name: alert}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/component: alert}}
  template:
    metadata: {labels: {app.kubernetes.io/component: alert}}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/component: alert}}
      containers:
        - name: tallygate
          args: [run, alert, --data=/var/lib/tallygate]
          envFrom: [{secretRef: {name: kafka}}, {secretRef: {name: receivers}}]
          resources: {requests: {cpu: 100m, memory: 256Mi}}
      volumes: [{name: state, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: alert}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: alert}}
