include: common.yml
task: write
output_type: generate_until
doc_to_target: "{{choices[answer]}}"
generation_kwargs:
  until: ["\n", ".", ",", "?", "!"]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: chrf
