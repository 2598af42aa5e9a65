apiVersion: apps/v1
kind: Deployment
metadata:
  name: perdure-worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-worker}
  # A pod that fails the replay gate is never ready, so its rollout replaces nothing.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: perdure-worker
        app.kubernetes.io/part-of: perdure
    spec:
      serviceAccountName: perdure-worker
      enableServiceLinks: false
      # Five seconds more than the worker's --grace.
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: perdure
          args: [worker]
          env:
            - {name: PERDURE_TASK_QUEUE, value: default}
            - {name: PERDURE_ADDRESS, value: "perdure.perdure-system.svc:7233"}
            - {name: PERDURE_CA_FILE, value: /etc/perdure/ca.crt}
            - {name: PERDURE_TOKEN_FILE, value: /etc/perdure/token}
            - {name: PERDURE_HEALTH, value: "[::]:9090"}
            - {name: PERDURE_LOG_FORMAT, value: json}
            # For the containers that move artifacts. The kustomization sets it to this container's image.
            - {name: PERDURE_HELPER_IMAGE, value: perdure}
            - name: PERDURE_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: PERDURE_POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 1Gi}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            initialDelaySeconds: 60
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: perdure, mountPath: /etc/perdure, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: perdure
          projected:
            sources:
              - serviceAccountToken: {audience: perdure, expirationSeconds: 3600, path: token}
              - configMap:
                  name: perdure-ca
                  items: [{key: ca.crt, path: ca.crt}]
        - name: tmp
          emptyDir: {}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: perdure-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: perdure-worker}
  minReplicas: 1
  maxReplicas: 10
  metrics:
    - type: External
      external:
        metric:
          name: perdure_demand
          selector:
            matchLabels: {taskQueue: default}
        # Tasks for each pod: half of a worker's 200 slots.
        target: {type: AverageValue, averageValue: "100"}
