# Perdure's image, for the install, its overlays and the workers. Set it here.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: perdure
    newName: perdure
    newTag: 0.2.0
