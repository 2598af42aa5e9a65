# A worker sets its pod's deletion cost. RBAC can only let it patch every pod of its namespace, so this policy restricts the patch.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: perdure-deletion-cost
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE]
  matchConditions:
    # The name may have a prefix or a suffix from kustomize. The stock role has no `update`, so an account with that
    # verb was given more on purpose.
    - name: stock-worker
      expression: >-
        request.userInfo.username.matches('^system:serviceaccount:[^:]+:.*perdure-worker') &&
        !authorizer.requestResource.check('update').allowed()
  variables:
    - name: before
      expression: dyn(oldObject.metadata)
    - name: after
      expression: dyn(object.metadata)
    - name: annotationsBefore
      expression: variables.before.?annotations.orValue({})
    - name: annotationsAfter
      expression: variables.after.?annotations.orValue({})
  validations:
    # A pod's token names the pod.
    - expression: >-
        variables.before.uid in request.userInfo.?extra[?'authentication.kubernetes.io/pod-uid'].orValue([])
      message: a Perdure worker may patch only its own pod
      reason: Forbidden
    - expression: >-
        object.spec == oldObject.spec &&
        [variables.before, variables.after].all(metadata, metadata.all(field,
          field in ['annotations', 'managedFields'] || variables.before[?field] == variables.after[?field])) &&
        [variables.annotationsBefore, variables.annotationsAfter].all(annotations, annotations.all(key,
          key == 'controller.kubernetes.io/pod-deletion-cost' ||
          variables.annotationsBefore[?key] == variables.annotationsAfter[?key]))
      message: a Perdure worker may change only its pod's deletion cost
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: perdure-deletion-cost
spec:
  policyName: perdure-deletion-cost
  validationActions: [Deny]
