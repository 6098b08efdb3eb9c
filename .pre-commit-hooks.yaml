- id: shardflow
  name: shardflow
  description: Check the sharding of the targets in [tool.shardflow]
  # The targets import your code and your version of JAX, so this runs in your own environment.
  language: system
  entry: shardflow lint --format concise
  pass_filenames: false
  files: (\.py|\.toml|\.ya?ml)$
