# Natural Questions, in its open form.
model:
  class_path: QuestionAnswering
data:
  class_path: NQ
