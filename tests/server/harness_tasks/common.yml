dataset_path: json
dataset_kwargs:
  data_files:
    test: tests/serving/harness_tasks/questions.jsonl
test_split: test
doc_to_text: "Question: {{question}}\nAnswer:"
