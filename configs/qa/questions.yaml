# Your own questions, from --data.source.
model:
  class_path: QuestionAnswering
data:
  class_path: Questions
