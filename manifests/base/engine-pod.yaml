# What the three roles' pods have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
  labels:
    app.kubernetes.io/part-of: perdure
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/part-of: perdure
        app.kubernetes.io/component: engine
    spec:
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/part-of: perdure}
          matchLabelKeys: [pod-template-hash]
      containers:
        - name: perdure
          envFrom:
            - configMapRef: {name: perdure-settings}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: PERDURE_SERVER_PEER_LISTEN
              value: "[$(POD_IP)]:7235"
          ports:
            - {name: peers, containerPort: 7235}
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          # Ready while the process holds its etcd lease and etcd answers.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # Fails if the event loop is blocked, or if the process stays without a lease although etcd answers.
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: peer-tls, mountPath: /etc/perdure/peer, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        # Listing the keys keeps the pod from starting until perdure-certificates has written them.
        - name: peer-tls
          secret:
            secretName: perdure-peer-tls
            items: [{key: ca.crt, path: ca.crt}, {key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        - name: tmp
          emptyDir: {}
