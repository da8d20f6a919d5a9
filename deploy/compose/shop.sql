CREATE DATABASE shop;
CREATE TABLE shop.payment (
  id       BIGINT AUTO_INCREMENT PRIMARY KEY,
  order_no VARCHAR(32) NOT NULL,
  status   VARCHAR(16) NOT NULL,
  amount   DECIMAL(18, 2) NOT NULL,
  INDEX (order_no)
);
CREATE TABLE shop.ledger_entry (
  id       BIGINT AUTO_INCREMENT PRIMARY KEY,
  order_no VARCHAR(32) NOT NULL,
  amount   DECIMAL(18, 2) NOT NULL,
  INDEX (order_no)
);

-- A-2 is booked with the wrong amount.
INSERT INTO shop.payment (order_no, status, amount) VALUES ('A-1', 'PAID', 12.99), ('A-2', 'PAID', 550.00);
INSERT INTO shop.ledger_entry (order_no, amount) VALUES ('A-1', 12.99), ('A-2', 55.00);

GRANT SELECT ON shop.* TO tallygate;
GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO tallygate;
