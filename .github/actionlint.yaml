self-hosted-runner:
  labels: [xpu, cuda, rocm]
