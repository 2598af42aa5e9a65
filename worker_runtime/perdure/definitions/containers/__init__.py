"""The steps that act on Kubernetes: job, script, service, volume and resource.

In the workflow, `job_step` and `object_steps` call the activities that `activities` declares. In the worker, `runner`
implements those: `assembly` completes a pod, `jobs` creates and follows its Job through `watch`, and `results` and
`job_logs` read what it left. `reaper` cleans up after runs that were terminated.
"""
