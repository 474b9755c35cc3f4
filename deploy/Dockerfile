# One image for `vattn`, and for Ray's head and worker nodes. From the repository's root:
#   docker build -f deploy/Dockerfile -t vattn .
# torch's wheels bring the CUDA libraries, so the host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim-bookworm

# The allocator and Triton's launchers are compiled on first use. KubeRay's probes call wget.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

# The dependencies take gigabytes, so they get a layer that a change to the source leaves alone.
RUN --mount=source=pyproject.toml,target=/src/pyproject.toml \
    python -c "import tomllib; p = tomllib.load(open('/src/pyproject.toml', 'rb'))['project']; \
print(*p['dependencies'], *p['optional-dependencies']['cuda'], sep='\n')" > /tmp/requirements.txt \
    && pip install --no-cache-dir -r /tmp/requirements.txt
RUN --mount=target=/src,rw pip install --no-cache-dir --no-deps /src

# A volume that is mounted on the cache takes this folder's owner.
RUN useradd --create-home --uid 1000 vattn && install -d -o vattn -g vattn /home/vattn/.cache
USER 1000
WORKDIR /home/vattn
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# NVIDIA's container toolkit adds the driver to the linker's cache. GKE's nodes do not use the toolkit: they only mount
# the driver at /usr/local/nvidia, and expect the image to look there, as NVIDIA's own images do.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENTRYPOINT ["vattn"]
