# Deploys an image, waits until it is available, and removes it again if that takes too long.
# The worker needs PERDURE_RESOURCES=namespace, and get, list, watch, create, patch and delete on deployments.
#
#   kubectl apply -f examples/pipelines/rollout.yaml
#   perdure start rollout --task-queue default -i '{"name": "preview-42"}' --wait
apiVersion: perdure.io/v1alpha1
kind: WorkflowDefinition
metadata:
  name: rollout
spec:
  taskQueue: default
  inputSchema:
    type: object
    required: [name]
    properties:
      name: {type: string}
      replicas: {type: integer, default: 1}
  steps:
    - name: deploy
      timeout: 5m
      resource:
        manifest:
          apiVersion: apps/v1
          kind: Deployment
          metadata: {name: "${input.name}"}
          spec:
            replicas: ${input.replicas}
            selector:
              matchLabels: {app: "${input.name}"}
            template:
              metadata:
                labels: {app: "${input.name}"}
              spec:
                containers:
                  - name: web
                    image: python:3.12-slim
                    command: [python, -m, http.server, "8000"]
                    readinessProbe: {tcpSocket: {port: 8000}, periodSeconds: 2}
        condition: Available
        until: ${object.status.updatedReplicas == object.spec.replicas}
      compensate:
        resource:
          action: delete
          manifest: {apiVersion: apps/v1, kind: Deployment, metadata: {name: "${input.name}"}}
  output: ${steps.deploy.output.status.readyReplicas}
