# The filter and map stages. map is stateful for plain JSON sources with an id; a new pod restores the state from Kafka.
apiVersion: apps/v1
kind: Deployment
metadata: {name: map}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/component: map}}
  template:
    metadata: {labels: {app.kubernetes.io/component: map}}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/component: map}}
      containers:
        - name: tallygate
          args: [run, filter, map, --data=/var/lib/tallygate]
          envFrom: [{secretRef: {name: kafka}}, {secretRef: {name: databases}}]
          resources: {requests: {cpu: 500m, memory: 512Mi}}
      volumes: [{name: state, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: map}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: map}}
