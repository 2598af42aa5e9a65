# A migration that runs once, however often this file is applied: by a person, by CI, or by GitOps after the TTL has
# deleted the execution. The SQL is not safe to repeat, and does not need to be.
#
#   kubectl apply -f examples/database-migration/migration.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shop-database
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Mi}
---
apiVersion: perdure.io/v1alpha1
kind: WorkflowDefinition
metadata:
  name: migrate
spec:
  version: "1"
  taskQueue: migrations
  inputSchema:
    type: object
    required: [sql]
    properties:
      sql: {type: string}
  steps:
    - name: apply
      job:
        timeout: 10m
        template:
          spec:
            volumes:
              - name: data
                persistentVolumeClaim: {claimName: shop-database}
            containers:
              - name: migrate
                image: python:3.12-slim
                volumeMounts:
                  - {name: data, mountPath: /data}
                env:
                  - {name: SQL, value: "${input.sql}"}
                command:
                  - python
                  - -c
                  - |
                    import json, os, sqlite3
                    database = sqlite3.connect("/data/shop.db")
                    database.executescript(f"BEGIN; {os.environ['SQL']}; COMMIT;")
                    with open("/dev/termination-log", "w") as output:
                        json.dump({"rowsChanged": database.total_changes}, output)
  output: "${steps.apply.output}"
---
apiVersion: perdure.io/v1alpha1
kind: WorkflowExecution
metadata:
  name: migration-0001-plans
spec:
  definitionRef: {name: migrate, version: "1"}
  idReusePolicy: RejectDuplicate
  ttlSecondsAfterFinished: 3600
  input:
    sql: |
      CREATE TABLE IF NOT EXISTS plans (name TEXT, cents INTEGER);
      INSERT INTO plans VALUES ('basic', 900), ('team', 4900)
