# perdure-certificates fills this in.
apiVersion: v1
kind: Secret
metadata:
  name: perdure-postgres-tls
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: perdure-postgres
spec:
  replicas: 1
  serviceName: perdure-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: perdure-postgres}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: perdure-postgres
        app.kubernetes.io/part-of: perdure
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      # The image's own user. See ../openshift for a cluster that assigns users itself.
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: docker.io/library/postgres:17.9-bookworm
          args:
            - postgres
            - --hba_file=/etc/postgres/settings/pg_hba.conf
            - --ident_file=/etc/postgres/settings/pg_ident.conf
            - --ssl=on
            - --ssl_ca_file=/etc/postgres/tls/ca.crt
            - --ssl_cert_file=/etc/postgres/tls/tls.crt
            - --ssl_key_file=/etc/postgres/tls/tls.key
            # Each of Perdure's servers opens up to 12.
            - --max_connections=200
            - --shared_buffers=512MB
            - --max_wal_size=4GB
          env:
            # Below the volume's root, which may hold lost+found and belongs to root.
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - {name: POSTGRES_INITDB_ARGS, value: --data-checksums}
            # The image requires one. pg_hba.conf accepts no password from anyone.
            - {name: POSTGRES_PASSWORD, value: unused}
          ports:
            - {name: postgres, containerPort: 5432}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 4Gi}
          # Over TCP, which is off while the image sets up a new database.
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=perdure]
            periodSeconds: 5
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: settings, mountPath: /etc/postgres/settings, readOnly: true}
            - {name: settings, mountPath: /docker-entrypoint-initdb.d/init.sql, subPath: init.sql, readOnly: true}
            - {name: tls, mountPath: /etc/postgres/tls, readOnly: true}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
        # PostgreSQL reads renewed certificates only when it is told to reload.
        - name: reload
          image: docker.io/library/postgres:17.9-bookworm
          command:
            - sh
            - -c
            - trap exit INT TERM; while sleep 3600 & wait; do psql -U postgres -Atc 'SELECT pg_reload_conf()'; done
          resources:
            requests: {cpu: 1m, memory: 16Mi}
            limits: {memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /var/run/postgresql}
      volumes:
        - name: settings
          configMap: {name: perdure-postgres}
        - name: tls
          secret:
            secretName: perdure-postgres-tls
            # PostgreSQL refuses a key that others can read.
            defaultMode: 0440
            items: [{key: ca.crt, path: ca.crt}, {key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
        - name: socket
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 512Mi}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
