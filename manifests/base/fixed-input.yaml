# A CRD's rules cannot name a free-form field, so they miss a change of input in an edit that also suspends or cancels the run.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: perdure-fixed-input
spec:
  matchConstraints:
    resourceRules:
      - apiGroups: [perdure.io]
        apiVersions: [v1alpha1]
        resources: [workflowexecutions]
        operations: [UPDATE]
  validations:
    - expression: >-
        dyn(object.spec).?input == dyn(oldObject.spec).?input && dyn(object.spec).?args == dyn(oldObject.spec).?args
      message: input and args cannot be changed; for a new run, use a new name or delete this one
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: perdure-fixed-input
spec:
  policyName: perdure-fixed-input
  validationActions: [Deny]
