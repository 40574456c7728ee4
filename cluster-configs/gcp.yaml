# Ray's cluster launcher on Google Cloud. Fill in each YOUR_..., then from the checkout, on a machine that reaches
# the private network and has "ray[default]" and google-api-python-client:
#
#   pip wheel --no-deps --wheel-dir dist . && ray get-auth-token --generate > /dev/null
#   ray up cluster-configs/gcp.yaml
#   ray exec cluster-configs/gcp.yaml "distbp solve --address auto --problem membrane --size 8000x8000"
#   ray down cluster-configs/gcp.yaml
#
# The job waits for the nodes that are still starting. After a new wheel, `ray up` again: all nodes restart.
# The nodes get no public address; they need a NAT gateway to fetch packages. Open the firewall once:
#
#   gcloud compute firewall-rules create distbp-nodes --network YOUR_VPC --allow tcp \
#       --source-tags distbp --target-tags distbp
#   gcloud compute firewall-rules create distbp-ssh --network YOUR_VPC --allow tcp:22 \
#       --source-ranges YOUR_NETWORK --target-tags distbp
cluster_name: distbp
max_workers: 3
head_node_type: head

auth:
  ssh_user: ubuntu

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
  use_internal_ips: true

available_node_types:
  head:
    resources: {}
    node_config: &node
      machineType: n2-standard-16
      tags: {items: [distbp]}
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 100
            sourceImage: projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64
      # An interface without accessConfigs has no external address.
      networkInterfaces:
        - subnetwork: projects/YOUR_PROJECT/regions/us-central1/subnetworks/YOUR_PRIVATE_SUBNET
  worker:
    min_workers: 3
    max_workers: 3
    resources: {}
    node_config: *node

file_mounts:
  ~/distbp-wheel: ./dist
  ~/distbp-configs: ./cluster-configs
  ~/.ray/auth_token: ~/.ray/auth_token

# All three lists are set, because Ray's defaults install a nightly build of Ray.
setup_commands:
  - cloud-init status --wait || true  # a new machine's own set-up holds apt's lock
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv
  - chmod 600 ~/.ray/auth_token
  - python3 -m venv ~/distbp-venv
  - ~/distbp-venv/bin/pip install ~/distbp-wheel/distbp-*.whl "ray[default]" google-api-python-client cryptography
  # A new wheel may have the old version number.
  - ~/distbp-venv/bin/pip install --force-reinstall --no-deps ~/distbp-wheel/distbp-*.whl
  - sudo ln -sf ~/distbp-venv/bin/ray ~/distbp-venv/bin/distbp /usr/local/bin/
  - distbp compile
head_setup_commands: []
worker_setup_commands: []

# Ray's defaults would open the dashboard to every address, and kill other programs' processes by name.
head_start_ray_commands:
  - >-
    ulimit -n 65536;
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
    sh ~/distbp-configs/restart.sh ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    ulimit -n 65536;
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
    sh ~/distbp-configs/restart.sh ray start --address=$RAY_HEAD_IP:6379
