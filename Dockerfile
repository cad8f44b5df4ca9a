# docker build -t ringattn:0.2.0 .
# For the CPU alone: --build-arg BUILDER=ubuntu:24.04 --build-arg RUNTIME=ubuntu:24.04
ARG BUILDER=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG RUNTIME=nvidia/cuda:13.0.1-runtime-ubuntu24.04
# The same for building and running, whichever the two images come with. Only they set CUDA_VERSION.
ARG NCCL=2.28.3-1+cuda13.0

FROM ${BUILDER} AS build
# The release preset's GPUs. "90-real" alone builds much sooner.
ARG CUDAARCHS="75-real;80-real;86-real;89-real;90-real;100-real;120"
ARG NCCL
RUN [ -z "$CUDA_VERSION" ] || { apt-get update && apt-get install -y --allow-downgrades \
      --allow-change-held-packages "libnccl2=$NCCL" "libnccl-dev=$NCCL"; }
WORKDIR /source
COPY dev .
RUN ./dev deps
COPY . .
RUN python3 -m venv /opt/ringattn && /opt/ringattn/bin/pip install --no-cache-dir .
ARG CUDNN=9.19.0.56
RUN [ -z "$CUDA_VERSION" ] || /opt/ringattn/bin/pip install --no-cache-dir --no-deps \
      "nvidia-cudnn-cu13==$CUDNN"

FROM ${RUNTIME}
ARG NCCL
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      --allow-downgrades --allow-change-held-packages ${CUDA_VERSION:+"libnccl2=$NCCL"} \
      ca-certificates ibverbs-providers libgomp1 libopenblas0-pthread openmpi-bin \
      openssh-client openssh-server python3 \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && groupadd --gid 10001 ringattn \
    && useradd --uid 10001 --gid 10001 --create-home --password '*' ringattn
COPY --from=build /opt/ringattn /opt/ringattn
COPY deploy/image/sshd_config /etc/ringattn/sshd_config
COPY deploy/image/ssh_config /etc/ssh/ssh_config.d/ringattn.conf
# Links rather than PATH, which a process that sshd starts would not have.
RUN ln -s /opt/ringattn/bin/ringattn* /usr/local/bin/ \
    && ln -s /opt/ringattn/share/ringattn /usr/local/share/ \
    && find /opt/ringattn -path '*/nvidia/cudnn/lib' >/etc/ld.so.conf.d/cudnn.conf && ldconfig
USER 10001:10001
WORKDIR /home/ringattn
EXPOSE 50051 8080
ENTRYPOINT ["ringattn"]
CMD ["doctor"]
