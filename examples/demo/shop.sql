-- The demo's shop. `go run ./examples/demo/record` runs this on MySQL and saves the binlog.
CREATE DATABASE pay_0;
CREATE DATABASE pay_1;
CREATE DATABASE books;
CREATE TABLE pay_0.payment (id INT PRIMARY KEY, order_no VARCHAR(20), status VARCHAR(10), fen BIGINT, KEY (order_no));
CREATE TABLE pay_1.payment LIKE pay_0.payment;
CREATE TABLE pay_0.refund LIKE pay_0.payment;
CREATE TABLE books.entry (id INT PRIMARY KEY AUTO_INCREMENT, order_no VARCHAR(20), yuan DECIMAL(12, 2), KEY (order_no));

-- Consistent orders. 0.10 + 0.20 is 0.30 here, and the two shards use the same ids.
INSERT INTO pay_0.payment VALUES (1, 'A-1001', 'PAID', 10000), (2, 'A-1002', 'PAID', 10), (3, 'A-1002', 'PAID', 20);
INSERT INTO pay_1.payment VALUES (1, 'A-1003', 'NEW', 1299), (2, 'A-1004', 'NEW', 8800);
INSERT INTO books.entry (order_no, yuan) VALUES ('A-1001', 100.00), ('A-1002', 0.30);
UPDATE pay_1.payment SET status = 'PAID' WHERE id = 1;
INSERT INTO books.entry (order_no, yuan) VALUES ('A-1003', 12.99);

-- A-1005: 500 fen are booked as 500 yuan.
INSERT INTO pay_0.payment VALUES (4, 'A-1005', 'PAID', 500);
INSERT INTO books.entry (order_no, yuan) VALUES ('A-1005', 500.00);

-- A-1006: the buyer is charged twice.
INSERT INTO pay_1.payment VALUES (3, 'A-1006', 'PAID', 4250), (4, 'A-1006', 'PAID', 4250);
INSERT INTO books.entry (order_no, yuan) VALUES ('A-1006', 42.50);

-- A-1001: a refund is booked only after the grace period, so its case opens and then resolves.
INSERT INTO pay_0.refund VALUES (1, 'A-1001', 'DONE', 3000);
DO SLEEP(7);
INSERT INTO books.entry (order_no, yuan) VALUES ('A-1001', -30.00);

-- A-1003: someone edits the ledger manually.
UPDATE books.entry SET yuan = 1.29 WHERE order_no = 'A-1003';
