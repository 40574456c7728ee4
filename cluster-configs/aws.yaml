# Ray's cluster launcher on AWS. Fill in each YOUR_..., then from the checkout, on a machine that reaches
# the private network and has "ray[default]" and boto3:
#
#   pip wheel --no-deps --wheel-dir dist . && ray get-auth-token --generate > /dev/null
#   ray up cluster-configs/aws.yaml
#   ray exec cluster-configs/aws.yaml "distbp solve --address auto --problem membrane --size 8000x8000"
#   ray down cluster-configs/aws.yaml
#
# The nodes get no public address; they need a NAT gateway to fetch packages.
cluster_name: distbp
max_workers: 3
head_node_type: head

auth:
  ssh_user: ubuntu

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

available_node_types:
  head:
    resources: {}
    node_config: &node
      InstanceType: m7i.4xlarge
      ImageId: YOUR_UBUNTU_24_04_IMAGE
      NetworkInterfaces:
        - DeviceIndex: 0
          AssociatePublicIpAddress: false
          SubnetId: YOUR_PRIVATE_SUBNET
          # A group that admits its own members on any TCP port, and SSH from your network.
          # The one Ray would make admits SSH from everywhere.
          Groups: [YOUR_SECURITY_GROUP]
  worker:
    min_workers: 3
    max_workers: 3
    resources: {}
    node_config: *node

file_mounts:
  ~/distbp-wheel: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

# All three lists are set, because Ray's defaults install a nightly build of Ray.
setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3-venv
  - chmod 600 ~/.ray/auth_token
  - python3 -m venv ~/distbp-venv
  - ~/distbp-venv/bin/pip install ~/distbp-wheel/distbp-*.whl "ray[default]" boto3
  - sudo ln -sf ~/distbp-venv/bin/ray ~/distbp-venv/bin/distbp /usr/local/bin/
head_setup_commands: []
worker_setup_commands: []

# Ray's defaults would open the dashboard to every address.
head_start_ray_commands:
  - >-
    ulimit -n 65536;
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:
    ray start --head --port=6379 --include-dashboard=false --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    ulimit -n 65536;
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379
