# PopQA, with the 15 new tokens of its paper.
model:
  class_path: QuestionAnswering
  max_new_tokens: 15
data:
  class_path: PopQA
