# The volumes are caches. They are persistent so that a restarted pod does not have to restore its state from Kafka.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: match}
spec:
  replicas: 3
  serviceName: pods
  podManagementPolicy: Parallel
  minReadySeconds: 60   # a pod is ready before it has caught up, so the rollout waits before stopping the next one
  selector: {matchLabels: {app.kubernetes.io/component: match}}
  template:
    metadata: {labels: {app.kubernetes.io/component: match}}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/component: match}}
      containers:
        - name: tallygate
          args: [run, match, --data=/var/lib/tallygate]
          envFrom: [{secretRef: {name: kafka}}]
          resources: {requests: {cpu: 1, memory: 1Gi}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: match}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: match}}
