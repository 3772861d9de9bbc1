# Disables fused multiply-add, so that ranges and random numbers round as TensorFlow's do.
set_source_files_properties(constants.c distributions.c TARGET_DIRECTORY shoal_objects
  PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-ftree-vectorize;-fno-math-errno")

target_sources(shoal_objects PRIVATE
  arithmetic.c
  array_ops.c
  assign.c
  attributes.c
  constants.c
  distributions.c
  fusion.c
  gather.c
  identity_value.c
  kernel.c
  kernel_util.c
  layout.c
  optimizers.c
  random.c
  random_positions.c
  reductions.c
  registry.c
  rows.c
  scatter.c
  seeded_ops.c
  segments.c
  selection.c
  shapes.c
  slices.c
  variable.c
  variable_changes.c)
