task: sums_chosen
custom_dataset: !function sums.questions
test_split: test
doc_to_text: text
output_type: multiple_choice
doc_to_choice: options
doc_to_target: 0
metric_list:
  - metric: acc
