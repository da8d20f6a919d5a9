apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tallygate

images:
  - {name: tallygate, newName: registry.example/tallygate, newTag: v1}   # where you pushed deploy/Dockerfile's image

resources: [namespace.yaml, gate.yaml, ingest.yaml, map.yaml, match.yaml, alert.yaml, console.yaml]

labels:
  - pairs: {app.kubernetes.io/name: tallygate}
    includeSelectors: true

patches:
  - path: pod.yaml
    target: {kind: Deployment|StatefulSet}

configMapGenerator:
  - name: topology
    files: [topology.yaml]
    options: {disableNameSuffixHash: true}   # so that editing a rule does not restart the gate
