apiVersion: perdure.io/v1alpha1
kind: WorkflowSignal
metadata:
  name: approve-order-1042
spec:
  executionRef: {name: order-1042}
  signalName: decision
  input: {approved: true, by: finance}
