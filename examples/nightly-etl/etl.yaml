# Every night: sum yesterday's sales for each region, in parallel pods, and post the total. If that fails, say so.
#
#   kubectl create secret generic etl --from-literal=warehouse=https://... --from-literal=chat=https://...
#   kubectl apply -f examples/nightly-etl/etl.yaml
apiVersion: perdure.io/v1alpha1
kind: WorkflowDefinition
metadata:
  name: nightly-etl
spec:
  taskQueue: etl
  timeout: 2h
  inputSchema:
    type: object
    properties:
      regions:
        type: array
        items: {type: string}
        default: [americas, europe, asia]
  steps:
    - name: extract
      forEach: {items: "${input.regions}", parallelism: 3}
      retry: {maxAttempts: 2}
      job:
        timeout: 20m
        template:
          spec:
            containers:
              - name: extract
                image: python:3.12-slim
                env:
                  - {name: REGION, value: "${item}"}
                command:
                  - python
                  - -c
                  - |
                    import json, os
                    # Stands in for a query of the region's database.
                    sales = {"americas": [120, 80], "europe": [45, 55, 200], "asia": [300]}[os.environ["REGION"]]
                    with open("/dev/termination-log", "w") as output:
                        json.dump({"orders": len(sales), "revenue": sum(sales)}, output)
    - name: load
      http:
        method: PUT
        url: "${secrets.etl.warehouse}/sales/${string(run.scheduledTime - duration('24h')).substring(0, 10)}"
        body:
          orders: "${steps.extract.output.map(region, region.orders).sum()}"
          revenue: "${steps.extract.output.map(region, region.revenue).sum()}"
  finally:
    - name: notify
      when: "${run.failure != null}"
      http:
        method: POST
        url: "${secrets.etl.chat}"
        body: {text: "${run.id} failed: ${run.failure.message}"}
        retry: {maxAttempts: 5}
  output: "${steps.extract.output}"
---
apiVersion: perdure.io/v1alpha1
kind: WorkflowSchedule
metadata:
  name: nightly-etl
spec:
  cron: "0 2 * * *"
  template:
    spec:
      definitionRef: {name: nightly-etl}
