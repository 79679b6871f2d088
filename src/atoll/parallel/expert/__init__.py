"""Expert parallelism: each process holds some of a layer's experts, and tokens go to them."""
