# These pods connect to the databases and the receivers, for traces, the rule editor and test notifications.
apiVersion: apps/v1
kind: Deployment
metadata: {name: console}
spec:
  replicas: 2
  selector: {matchLabels: {app.kubernetes.io/component: console}}
  template:
    metadata: {labels: {app.kubernetes.io/component: console}}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/component: console}}
      containers:
        - name: tallygate
          args: [run, console, --data=/var/lib/tallygate]
          envFrom:
            - secretRef: {name: kafka}
            - secretRef: {name: console}
            - secretRef: {name: databases}
            - secretRef: {name: receivers}
          resources: {requests: {cpu: 250m, memory: 512Mi}}
      volumes: [{name: state, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: console}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: console}}
---
apiVersion: v1
kind: Service
metadata: {name: console}
spec:
  selector: {app.kubernetes.io/component: console}
  ports: [{name: http, port: 8080}]
