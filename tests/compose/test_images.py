import json
import shutil
import uuid

from tests.support.containers import ROOT, Stack, output, succeeds


def inspect(image):
    return json.loads(output("docker", "image", "inspect", image))[0]


def test_only_the_workers_image_has_torch(images, base_image):
    for service, image in images.items():
        python = ["docker", "run", "--rm", "--entrypoint=python", image, "-c"]
        assert succeeds(*python, "import torch") == (service == "worker")
    for image in filter(None, [*images.values(), base_image]):
        print(f"\n{image}: {inspect(image)['Size'] / 1e6:,.0f} MB", end="")


def test_a_worker_can_find_gkes_driver_and_write_to_tritons_cache(images):
    script = 'echo "$LD_LIBRARY_PATH" && touch "$TRITON_CACHE_DIR/file"'
    shell = ["docker", "run", "--rm", "--entrypoint=sh", images["worker"], "-c"]
    assert output(*shell, script).strip() == "/usr/local/nvidia/lib64"


def test_a_change_to_the_source_installs_no_dependency_again(images, base_image, tmp_path):
    copy = shutil.copytree(
        ROOT, tmp_path / "octavo", ignore=shutil.ignore_patterns(".venv", ".git", "build")
    )
    with (copy / "octavo/cli.py").open("a") as source:
        source.write(f"# {uuid.uuid4()}\n")  # the engine has cached the changes of earlier runs
    log = Stack(copy, BASE_IMAGE=base_image, IMAGE_TAG="test-changed").build()
    assert "Successfully built octavo" in log
    assert "Collecting" not in log and "Setting up" not in log  # what pip and apt would say
    for image in images.values():
        old, new = (inspect(name)["RootFS"]["Layers"] for name in (image, f"{image}-changed"))
        output("docker", "image", "rm", f"{image}-changed")
        assert old[:-2] == new[:-2] and old != new  # the wheel, and its installation
