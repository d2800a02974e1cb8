include: common.yml
task: predict
output_type: loglikelihood
doc_to_target: " {{choices[answer]}}"
metric_list:
  - metric: perplexity
  - metric: acc
