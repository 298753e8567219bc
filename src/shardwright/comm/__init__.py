"""All communication, under the stricter of gloo's and NCCL's rules."""
