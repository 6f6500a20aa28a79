import pytest

from phalanx.storage import outside_paths, roles
from phalanx.storage.roles import Role

NAMES = {
    Role.INPUT: "corpus/train.bin meta.pkl input.txt conf/local/default.yaml lib/ ops.cpython-311.so layout/ log_mel/ "
    ".cache/ data/logs/ data/features.pt pretrained/model.safetensors best_config.yaml tokenizer.json token_ids.npy",
    Role.OUTPUT: "checkpoints/ out/ out-small/ outputs/ runs/ results/ snapshot.pt last.ckpt model.pth step.txt "
    "pytorch_model.bin state.json metrics.csv model_best.pth.tar MyCheckpoints/ cache/ckpt/ models/ params.msgpack",
    Role.PRIVATE: ".env .env.local .env-prod prod.env .envrc env.sh secrets.yaml aws_credentials.json server.pem "
    "hf_token.json wandb_key.txt data/.env",
    Role.CLUTTER: ".idea/ .DS_Store .coverage old.log slurm-7.out logs/ lightning_logs/ wandb/ node_modules/ a.py~",
}


@pytest.mark.parametrize("role", NAMES)
def test_a_name_tells_what_an_ignored_path_is_for(role):
    found = {name: roles.role_of(name.rstrip("/"), name.endswith("/")) for name in NAMES[role].split()}
    assert found == dict.fromkeys(found, role)


def test_named_weights_are_an_input_unless_they_are_a_runs_or_are_to_be_written():
    assert roles.is_given_as_input("models/base.pt", "--init-from")
    assert roles.is_given_as_input("server.log", "--train-file")
    assert not roles.is_given_as_input("server.log", "--log-file")
    assert not roles.is_given_as_input("models/base.pt", "--save_to")
    assert not roles.is_given_as_input("models/base.pt", "--resume")
    assert not roles.is_given_as_input("mine", "--model_dir")
    assert not roles.is_given_as_input("out/base.pt", "--init-from")


def test_paths_are_found_in_options_overrides_and_shell_lines():
    named = outside_paths.named_in(["--a", "./x/y", "--b=../z", "c.d=e", "/full", "cd k && python t.py --out ../r;"])
    assert {"x/y": "--a", "../z": "--b", "e": "c.d", "../r": "--out"}.items() <= named.items()
    assert "/full" not in named
