# Your own questions, from --data.source.
model:
  class_path: QuestionAnswering
  max_new_tokens: 32
data:
  class_path: Questions
