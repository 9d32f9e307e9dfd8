# See docs/reference/deployment.md. RabbitMQ and Redis are yours to provide.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: handrail
resources: [intake.yaml, intervention.yaml, worker.yaml, scaler.yaml]
patches:
  - {path: common.yaml, target: {kind: Deployment}}
labels:
  - {pairs: {app.kubernetes.io/name: handrail}, includeSelectors: true}
images:
  - {name: handrail, newName: registry.example.com/handrail, newTag: 0.1.0}
