#!/usr/bin/env bash
# Runs every check of this directory. Nothing here needs a cloud account or talks to a cloud.
#
#   PYTHON          a Python that has cloudckpt[all] and the dependency group test (default: python3)
#   TERRAFORM_FROM  registry: the terraform on PATH, with providers from its registry
#                   conda-forge: terraform and providers installed into .tools/ by micromamba
#
# Having terraform does not mean reaching its registry, so the default is conda-forge in CI and
# wherever micromamba or an earlier install is found.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
tools=$(dirname "$here")/.tools
packages=(terraform=1.15 terraform-provider-aws=6 terraform-provider-google=7)
python=${PYTHON:-python3}
export CHECKPOINT_DISABLE=1 TF_IN_AUTOMATION=1 TF_INPUT=0

have() { command -v "$1" >/dev/null; }
die() {
  echo "terraform/check.sh: $*" >&2
  exit 1
}

"$python" -c 'import cloudckpt, moto, pytest' || die "set PYTHON to a Python that has cloudckpt[all] and the dependency group test."

default=conda-forge
if have terraform && ! have micromamba && [[ ! -d $tools/terraform && -z ${CI:-} ]]; then
  default=registry
fi

case ${TERRAFORM_FROM:-$default} in
registry)
  have terraform || die "terraform is not on PATH. Install it, or set TERRAFORM_FROM=conda-forge."
  export TF_PLUGIN_CACHE_DIR=${TF_PLUGIN_CACHE_DIR:-$tools/terraform-cache}
  export TF_PLUGIN_CACHE_MAY_BREAK_DEPENDENCY_LOCK_FILE=1
  mkdir -p "$TF_PLUGIN_CACHE_DIR"
  ;;
conda-forge)
  if [[ $(cat "$tools/terraform/installed" 2>/dev/null) != "${packages[*]}" ]]; then
    have micromamba || die "micromamba is not on PATH. Install it, or install terraform and set TERRAFORM_FROM=registry."
    rm -rf "$tools/terraform"
    micromamba create --quiet --yes --prefix "$tools/terraform" --override-channels --channel conda-forge "${packages[@]}"
    echo "${packages[*]}" >"$tools/terraform/installed"
  fi
  export PATH=$tools/terraform/bin:$PATH TF_CLI_CONFIG_FILE=/dev/null
  export TF_CLI_ARGS_init="-plugin-dir='$tools/terraform/plugins'"
  ;;
*) die "TERRAFORM_FROM must be registry or conda-forge." ;;
esac

terraform fmt -check -diff -recursive "$here"

# In a copy, to leave the state, variables and lock file of someone who uses an example alone.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
tar -C "$here" --exclude '.terraform*' --exclude '*.tfstate*' --exclude '*.tfvars*' -cf - modules examples |
  tar -C "$copy" -xf -

for directory in "$copy"/modules/* "$copy"/examples/*; do
  echo "== ${directory#"$copy"/}"
  terraform -chdir="$directory" init -backend=false >/dev/null
  terraform -chdir="$directory" validate
  terraform -chdir="$directory" test
done

TERRAFORM_COPY=$copy "$python" -m pytest "$here/tests" "$@"
