# An order over 1,000 waits for a person. If it is rejected, or nobody answers, its stock is released.
#
#   perdure worker examples/order-approval/activities.py --task-queue orders
#   kubectl apply -f examples/order-approval/order.yaml
#   kubectl apply -f examples/order-approval/approve.yaml      # or reject.yaml
apiVersion: perdure.io/v1alpha1
kind: WorkflowDefinition
metadata:
  name: order
spec:
  taskQueue: orders
  inputSchema:
    type: object
    required: [items, total]
    properties:
      items: {type: array, minItems: 1, items: {type: string}}
      total: {type: number, minimum: 0}
  steps:
    - name: reserve
      activity: {name: reserve, input: "${input.items}", timeout: 30s, retry: {maxAttempts: 5}}
      compensate:
        activity: {name: release, input: "${input.items}"}
    - name: approval
      when: "${input.total > 1000}"
      waitForSignal: {name: decision, timeout: 24h}
    - name: rejected
      when: "${steps.approval.output != null && !steps.approval.output.approved}"
      fail: {message: "The order was rejected by ${steps.approval.output.by}", type: Rejected}
    - name: ship
      forEach: {items: "${input.items}"}
      activity: {name: ship, input: "${item}"}
  output: {parcels: "${steps.ship.output}"}
---
apiVersion: perdure.io/v1alpha1
kind: WorkflowExecution
metadata:
  name: order-1042
spec:
  definitionRef: {name: order}
  input: {items: [desk, chair], total: 1250}
