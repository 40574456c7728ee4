# One job on Kubernetes, with the KubeRay operator in a version that has authOptions.
# A network policy must let its pods reach each other on any TCP port.
# Fill in YOUR_GIT_URL, then:
#
#   kubectl apply -f cluster-configs/kuberay.yaml && kubectl logs -f job/distbp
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
          # Each pod installs distbp before its Ray node starts, into a folder on the node's import path.
          initContainers:
            - name: install
              image: &image rayproject/ray:2.61.0-py311
              command: [pip, install, --user, "distbp @ git+YOUR_GIT_URL"]
              env:
                - &site {name: PYTHONUSERBASE, value: /opt/distbp}
              volumeMounts: &mounts
                - {name: distbp, mountPath: /opt/distbp}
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
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {cpu: "8", memory: 32Gi}
    workerGroupSpecs:
      - groupName: workers
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec: *pod
