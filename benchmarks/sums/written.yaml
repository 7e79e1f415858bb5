task: sums_written
custom_dataset: !function sums.questions
test_split: test
doc_to_text: text
output_type: generate_until
doc_to_target: " {{options[0]}}"
generation_kwargs:
  until: ["\n"]
  max_gen_toks: 8
  do_sample: false
metric_list:
  - metric: exact_match
