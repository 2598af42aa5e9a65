# Runs a daily job for a range of past days, a few at a time. One day's failure does not stop the others, and the cache
# lets a second backfill skip the days that succeeded.
#
#   kubectl apply -f examples/pipelines/backfill.yaml
#   perdure start backfill --task-queue default -i '{"from": "2026-01-30", "days": 3}' --wait
apiVersion: perdure.io/v1alpha1
kind: WorkflowDefinition
metadata:
  name: backfill
spec:
  taskQueue: default
  inputSchema:
    type: object
    required: [from, days]
    properties:
      from: {type: string}
      days: {type: integer, minimum: 1}
  templates:
    - name: daily
      cache: {key: "${input.day}", maxAge: 7d}
      retry: {maxAttempts: 2}
      script:
        image: python:3.12-slim
        source: echo "Loaded $1"
        args: ["${input.day}"]
        result: stdout
  steps:
    - name: days
      forEach: {items: "${lists.range(input.days)}", parallelism: 3, failFast: false}
      steps:
        - name: start
          set: ${timestamp(input.from + 'T00:00:00Z') + duration(string(item * 24) + 'h')}
        - name: load
          use: {template: daily, input: {day: "${steps.start.output.substring(0, 10)}"}}
      output: ${steps.load.output}
  output: ${steps.days.output}
