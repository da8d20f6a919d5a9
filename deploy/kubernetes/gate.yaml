apiVersion: apps/v1
kind: Deployment
metadata: {name: gate}
spec:
  replicas: 3
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector: {matchLabels: {app.kubernetes.io/component: gate}}
  template:
    metadata: {labels: {app.kubernetes.io/component: gate}}
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          labelSelector: {matchLabels: {app.kubernetes.io/component: gate}}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: tallygate
          args: [run, proxy, --data=/var/lib/tallygate]
          envFrom: [{secretRef: {name: kafka}}]
          resources: {requests: {cpu: 500m, memory: 512Mi}}
          lifecycle: {preStop: {sleep: {seconds: 15}}}   # while the load balancer deregisters the pod
      volumes: [{name: state, emptyDir: {}}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gate}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app.kubernetes.io/component: gate}}
---
apiVersion: v1
kind: Service
metadata: {name: gate}
spec:
  type: LoadBalancer
  # Most clouds give a load balancer a public address, unless a provider-specific annotation makes it internal.
  loadBalancerSourceRanges: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
  selector: {app.kubernetes.io/component: gate}
  # A broker's port is 9093 + its id - gate.first_broker. Add a port for each additional broker.
  ports:
    - {name: bootstrap, port: 9092}
    - {name: broker-1, port: 9093}
    - {name: broker-2, port: 9094}
    - {name: broker-3, port: 9095}
    - {name: broker-4, port: 9096}
    - {name: broker-5, port: 9097}
    - {name: broker-6, port: 9098}
