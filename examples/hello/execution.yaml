apiVersion: perdure.io/v1alpha1
kind: WorkflowExecution
metadata:
  name: hello-ada
spec:
  workflowType: hello
  taskQueue: greetings
  input: Ada
