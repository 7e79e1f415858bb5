# kubectl patch deployment octavo-worker --patch-file deploy/kubernetes/patches/gpu.yaml
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            # Fails if torch cannot use the GPU, instead of falling back to the CPU.
            - {name: OCTAVO_DEVICE, value: cuda}
          resources:
            limits: {cpu: "4", memory: 32Gi, nvidia.com/gpu: 1}
