# Ray's cluster launcher on AWS. Fill in each YOUR_..., then from the checkout, on a machine that reaches
# the private network and has "ray[default]" and boto3:
#
#   pip wheel --no-deps --wheel-dir dist . && ray get-auth-token --generate > /dev/null
#   ray up cluster-configs/aws.yaml
#   ray exec cluster-configs/aws.yaml "distbp solve --address auto --problem membrane --size 8000x8000"
#   ray down cluster-configs/aws.yaml
#
# The job waits for the nodes that are still starting. After a new wheel, `ray up` again: all nodes restart.
# The nodes get no public address; they need a NAT gateway to fetch packages. Make their group once:
#
#   aws ec2 create-security-group --vpc-id YOUR_VPC --group-name distbp --description distbp
#   aws ec2 authorize-security-group-ingress --group-id YOUR_SECURITY_GROUP --protocol tcp --port 0-65535 \
#       --source-group YOUR_SECURITY_GROUP
#   aws ec2 authorize-security-group-ingress --group-id YOUR_SECURITY_GROUP --protocol tcp --port 22 \
#       --cidr YOUR_NETWORK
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
      # The image's own 8 GB would not hold the packages and what Ray spills.
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 100, VolumeType: gp3, DeleteOnTermination: true}
      NetworkInterfaces:
        - DeviceIndex: 0
          AssociatePublicIpAddress: false
          SubnetId: YOUR_PRIVATE_SUBNET
          # The group that Ray would make admits SSH from everywhere.
          Groups: [YOUR_SECURITY_GROUP]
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
  - ~/distbp-venv/bin/pip install ~/distbp-wheel/distbp-*.whl "ray[default]" boto3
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
