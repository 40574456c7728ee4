# One job on Kubernetes, with the KubeRay operator in a version that has authOptions.
# A network policy must let its pods reach each other on any TCP port.
# Fill in YOUR_GIT_URL. The job is made once all workers are ready, and must be deleted to run again:
#
#   kubectl delete --ignore-not-found --cascade=foreground -f cluster-configs/kuberay.yaml
#   kubectl apply -f cluster-configs/kuberay.yaml
#   kubectl wait --for=create --timeout=30m job/distbp && kubectl logs -f --pod-running-timeout=10m job/distbp
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: distbp
spec:
  entrypoint: python -m distbp solve --address auto --problem membrane --size 8000x8000
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        disable-usage-stats: "true"
      template:
        spec: &pod
          # Each pod installs and compiles distbp before its Ray node starts, in a folder on the node's import path.
          initContainers:
            - name: install
              image: &image rayproject/ray:2.61.0-py311
              command: [pip, install, --user, "distbp @ git+YOUR_GIT_URL"]
              env:
                - &site {name: PYTHONUSERBASE, value: /opt/distbp}
              volumeMounts: &mounts
                - {name: distbp, mountPath: /opt/distbp}
            - name: compile
              image: *image
              command: [python, -m, distbp, compile]
              env: [*site]
              volumeMounts: *mounts
              resources: &resources
                # The disk holds the packages and what Ray spills.
                requests: {cpu: "8", memory: 32Gi, ephemeral-storage: 50Gi}
                limits: {cpu: "8", memory: 32Gi}
          volumes:
            - {name: distbp, emptyDir: {}}
          containers:
            - name: ray
              # This image has ray[default], which KubeRay's probes and job submission need.
              image: *image
              volumeMounts: *mounts
              env:
                - *site
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: "disabled:"}
              resources: *resources
    workerGroupSpecs:
      - groupName: workers
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec: *pod
