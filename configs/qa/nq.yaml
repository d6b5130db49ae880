# Natural Questions, in its open form.
model:
  class_path: QuestionAnswering
  max_new_tokens: 32
data:
  class_path: NQ
